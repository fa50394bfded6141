rapt_add_kernel(cuda_general PRIORITY 99 SOURCES entry.cu)
