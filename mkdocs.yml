site_name: Lobule
site_description: Breast ultrasound and MRI analysis for research
copyright: For research use only. Not a medical device.
use_directory_urls: false  # so that the pages open from disk
theme:
  name: mkdocs
  highlightjs: false  # it would load from the internet
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorials:
      - Analyze scans: tutorials/analyze.md
      - Train on your data: tutorials/train.md
      - Reproduce a paper: tutorials/reproduce.md
  - Analysis:
      - Inputs and outputs: analyze.md
      - Tables: tables.md
      - Ultrasound: ultrasound.md
      - Measurements: measurements.md
      - Radiomics: radiomics.md
      - Reading MRI: mri.md
      - Reports: reports.md
      - Review in the browser: review.md
      - Corrections: corrections.md
      - Change between visits: change.md
      - Cohorts: cohorts.md
      - DICOM objects: dicom.md
      - PACS: pacs.md
  - Training:
      - Data sets: datasets.md
      - Training: training.md
      - Evaluation: evaluation.md
      - Importing nnU-Net: nnunet.md
      - Add a task: add-a-task.md
      - Published methods:
          - Overview: methods/README.md
          - TR-IMUnet: methods/tr-imunet.md
          - Residual attention U-Net: methods/res-scab-unet.md
          - RBCDS: methods/rbcds.md
          - Density U-Net: methods/density-unet.md
  - Reference:
      - Commands: commands.md
      - Python: python.md
      - findings.json: findings.md
      - Bundled models: models.md
      - Limits: limits.md
      - Benchmarks: figures.md
      - Glossary: glossary.md
      - Architecture: architecture.md
