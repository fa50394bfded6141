# On Hopper its block-scaled instruction is emulated, so that the rest can be tested there.
rapt_add_kernel(sm120_prefill PRIORITY 40 CHIPS 120a 121a 90 TUNED KEEP_PTX 120a SOURCES entry.cu)
