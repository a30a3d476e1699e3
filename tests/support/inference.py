"""Settings of ONNX Runtime that shorten the tests. They do not apply to subprocesses."""

import hashlib
import threading
import uuid

import numpy as np
import onnxruntime

MAX_CACHED_BYTES = 300 * 10**6


def disable_spinning(patch):
    """Idle threads busy-wait by default, which takes the cores of the other test processes."""
    create_default_options = onnxruntime.SessionOptions

    def create_options():
        options = create_default_options()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    patch.setattr(onnxruntime, "SessionOptions", create_options)


def memoize_sessions(patch):
    """Reuse a session's outputs for identical inputs, since many tests analyze the same simulated images."""
    run_session, cache, lock = onnxruntime.InferenceSession.run, {}, threading.Lock()
    cached_bytes = 0

    def run_cached(session, output_names, inputs):
        nonlocal cached_bytes
        # id(session) is not unique: it is reused after the session is freed.
        session_id = vars(session).setdefault("cache_id", uuid.uuid4())
        key = (session_id, repr(output_names), *(hash_input(*item) for item in inputs.items()))
        if (outputs := cache.get(key)) is None:
            outputs = run_session(session, output_names, inputs)
            with lock:
                if cache.setdefault(key, outputs) is outputs:
                    cached_bytes += count_bytes(outputs)
                while cached_bytes > MAX_CACHED_BYTES:
                    cached_bytes -= count_bytes(cache.pop(next(iter(cache))))
        return [output.copy() for output in outputs]

    patch.setattr(onnxruntime.InferenceSession, "run", run_cached)


def hash_input(name, values):
    array = np.ascontiguousarray(values)
    return name, array.shape, array.dtype.str, hashlib.sha256(array).digest()


def count_bytes(arrays):
    return sum(array.nbytes for array in arrays)
