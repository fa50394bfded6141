# The model of tcgen05 under a PTX interpreter, which the tests in tests/python/tcgen05 load.
file(GLOB sources CONFIGURE_DEPENDS interpreter/*.cpp)
add_library(tcgen05_interpreter SHARED ${sources})
target_include_directories(tcgen05_interpreter PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(tcgen05_interpreter PRIVATE rapt_front_end_options)
target_compile_options(tcgen05_interpreter PRIVATE -O2 -fno-strict-aliasing)
set_property(SOURCE interpreter/floats.cpp PROPERTY COMPILE_OPTIONS -frounding-math)

# What follows needs nvcc, but no GPU.
if(NOT RAPT_BUILD_MODEL_TESTS)
  return()
endif()
find_package(CUDAToolkit 12.9 QUIET)
if(NOT CUDAToolkit_FOUND)
  message(STATUS "rapt: no tests of sm100_prefill on the CPU, which need CUDA 12.9 or later")
  return()
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

# CuTe's headers come with NVIDIA's wheel, which `make test` installs.
find_package(Python QUIET COMPONENTS Interpreter)
find_path(RAPT_CUTE_INCLUDE_DIR cute/arch/mma_sm100_desc.hpp REQUIRED
          HINTS ${Python_SITEARCH}/cutlass_library/source/include)
include(${PROJECT_SOURCE_DIR}/cmake/ProvideGoogleTest.cmake)
add_executable(rapt_cute_tests cute_test.cpp)
target_include_directories(rapt_cute_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(rapt_cute_tests SYSTEM PRIVATE ${RAPT_CUTE_INCLUDE_DIR}
                           ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(rapt_cute_tests PRIVATE rapt_options GTest::gtest_main)
target_compile_options(rapt_cute_tests PRIVATE -O0)
add_test(NAME rapt_cute_tests COMMAND rapt_cute_tests)

# The library with sm100_prefill as its one GPU kernel, over a stand-in for the CUDA runtime.
set(cuda ${PROJECT_SOURCE_DIR}/src/cuda)
set(fast_kernels ${cuda}/sm100/prefill/entry.cu ${cuda}/scheduler/plan.cu)
set(ptx_only -std=c++20 -gencode=arch=compute_100f,code=compute_100f -no-compress -lineinfo)
file(GLOB runtime CONFIGURE_DEPENDS ${cuda}/runtime/*.cpp)
# Of two definitions the first counts, so without_cuda.cpp and the real runtime only fill the gaps.
add_library(rapt_on_model SHARED cuda_runtime.cpp ${runtime} ${fast_kernels}
            ${cuda}/collective/combine.cu ${cuda}/without_cuda.cpp)
target_link_libraries(rapt_on_model PRIVATE rapt_api rapt_cpu rapt_options tcgen05_interpreter
                      CUDA::cudart_static)
target_compile_definitions(rapt_on_model PRIVATE RAPT_BUILT_ARCHITECTURES=100
                           RAPT_PTX_ARCHITECTURE=100)
target_compile_options(rapt_on_model PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>
                       "$<$<COMPILE_LANGUAGE:CUDA>:${ptx_only}>")
set_property(SOURCE ${fast_kernels} PROPERTY COMPILE_OPTIONS --use_fast_math)
target_link_options(rapt_on_model PRIVATE LINKER:--allow-multiple-definition LINKER:--no-undefined
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(rapt_on_model PROPERTIES LINKER_LANGUAGE CXX)
