rapt_add_kernel(sm80_prefill PRIORITY 50 KIND prefill TUNED SOURCES entry.cu entry_8bit.cu)
