option(RAPT_FAIL_ON_SPILL "Fail the build when a tuned GPU kernel spills registers" OFF)
option(RAPT_LINE_INFO "Keep source lines in the GPU code, for profilers and sanitizers" OFF)
include(${PROJECT_SOURCE_DIR}/cmake/AddKernel.cmake)

add_library(rapt_cuda OBJECT)
target_link_libraries(rapt_cuda PUBLIC rapt_options)

# What is no attention kernel: the runtime, the small kernels round those, and the other operators.
if(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  find_package(CUDAToolkit 12.5 REQUIRED)
  target_link_libraries(rapt_cuda PUBLIC CUDA::cudart_static)
  rapt_portable_code(portable_code ptx_architecture)
  file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp collective/*.cu ops/*.cu repack/*.cpp
       repack/*.cu)
  rapt_add_cuda_sources("${portable_code}" FALSE ${sources})
  rapt_add_cuda_sources("${portable_code}" TRUE scheduler/plan.cu)

  string(REGEX MATCHALL "[0-9]+" chips "${RAPT_RESOLVED_CUDA_ARCHITECTURES}")
  list(JOIN chips "," chips)
  set_property(SOURCE runtime/devices.cpp PROPERTY COMPILE_DEFINITIONS
               RAPT_BUILT_ARCHITECTURES=${chips} RAPT_PTX_ARCHITECTURE=${ptx_architecture})
  if(RAPT_BUILD_CHIP_TESTS)
    set_property(TARGET rapt_cuda PROPERTY CUDA_COMPILER_LAUNCHER
                 sh ${PROJECT_SOURCE_DIR}/cmake/keep_ptxas_report.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
else()
  target_sources(rapt_cuda PRIVATE without_cuda.cpp)
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernel.cmake)
foreach(kernel IN LISTS kernels)
  include(${kernel})
endforeach()
rapt_write_kernel_table()
