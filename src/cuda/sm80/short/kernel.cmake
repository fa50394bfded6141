rapt_add_kernel(sm80_short PRIORITY 13 TUNED SOURCES entry.cu plan.cpp defaults.cpp)
