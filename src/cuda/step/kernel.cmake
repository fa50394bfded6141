rapt_add_kernel(mixed_step PRIORITY 15 SOURCES entry.cpp)
