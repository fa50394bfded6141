# Not TUNED, as sm80_float32 is not, whose host code it uses.
rapt_add_kernel(sm90_float32 PRIORITY 58 CHIPS 90a SOURCES entry.cu)
