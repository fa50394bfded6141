# Not TUNED: float32's bound needs exact division, tanh and subnormals.
rapt_add_kernel(sm80_float32 PRIORITY 60 SOURCES entry.cu direct.cu list_tiles.cu choice.cpp launch.cpp)
