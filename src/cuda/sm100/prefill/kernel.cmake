option(RAPT_SM100_ON_MODEL "For tests: build sm100_prefill for Hopper, over a model of tcgen05" OFF)

if(RAPT_SM100_ON_MODEL)
  rapt_add_kernel(sm100_prefill PRIORITY 39 CHIPS 90a SOURCES entry.cu)
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/entry.cu APPEND PROPERTY COMPILE_OPTIONS
               --use_fast_math -DRAPT_SM100_ON_MODEL -I${PROJECT_SOURCE_DIR}/tests)
else()
  set(absence "")
  if(RAPT_RESOLVED_CUDA_ARCHITECTURES AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    set(absence ABSENT "it needs CUDA 12.9 or later to build")
  endif()
  rapt_add_kernel(sm100_prefill PRIORITY 39 CHIPS 100f TUNED KEEP_PTX 100f SOURCES entry.cu ${absence})
endif()
