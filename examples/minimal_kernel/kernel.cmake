rapt_add_kernel(cuda_minimal PRIORITY 90 SOURCES entry.cu)
