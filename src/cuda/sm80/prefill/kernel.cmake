rapt_add_kernel(sm80_prefill PRIORITY 50 TUNED SOURCES entry.cu entry_8bit.cu)

# From the front end that it shares with sm_90, one 8-bit variant spills on sm_100.
set(source ${CMAKE_CURRENT_LIST_DIR}/entry_8bit.cu)
get_property(options SOURCE ${source} PROPERTY COMPILE_OPTIONS)
list(TRANSFORM options REPLACE "compute_90,code=sm_100" "compute_100,code=sm_100")
set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${options})
