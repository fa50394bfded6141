rapt_add_kernel(sm80_prefill PRIORITY 50 TUNED SOURCES entry.cu entry_8bit.cu)
