"""Operations on arrays and grids."""
