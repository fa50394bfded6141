rapt_add_kernel(sm80_decode PRIORITY 20 TUNED
                SOURCES entry.cu bytes.cu direct.cu one_range.cu plain.cu staged.cu staged_8bit.cu)
