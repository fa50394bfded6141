rapt_add_kernel(sm80_latent PRIORITY 55 TUNED SOURCES entry.cu)
