rapt_add_kernel(sm90_latent PRIORITY 35 CHIPS 90a TUNED
                SOURCES entry.cu entry_float16.cu entry_bfloat16.cu fixup.cu plan.cu)
