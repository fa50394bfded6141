"""The benchmark behind `rapt bench`. `results`, `report` and `plot` need no PyTorch."""
