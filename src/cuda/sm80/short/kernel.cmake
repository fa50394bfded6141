rapt_add_kernel(sm80_short PRIORITY 13 KIND short_sequences TUNED
                SOURCES entry.cu plan.cpp defaults.cpp)
