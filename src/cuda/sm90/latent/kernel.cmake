rapt_add_kernel(sm90_latent PRIORITY 35 CHIPS 90a TUNED SOURCES entry.cu)
