rapt_add_kernel(sm90_prefill PRIORITY 30 KIND prefill CHIPS 90a TUNED
                SOURCES entry.cu entry_8bit.cu entry_hiding.cu entry_scaled.cu arguments.cpp)
