rapt_add_kernel(sm90_short PRIORITY 12 KIND short_sequences CHIPS 90a TUNED
                SOURCES entry.cu one_step.cu)
