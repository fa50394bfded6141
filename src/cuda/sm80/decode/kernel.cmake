rapt_add_kernel(sm80_decode PRIORITY 20 TUNED
                SOURCES entry.cu direct.cu one_range.cu staged.cu staged_8bit.cu)
