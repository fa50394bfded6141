cmake_minimum_required(VERSION 3.24)

file(STRINGS include/rapt/rapt.h version_line REGEX "^#define RAPT_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(rapt VERSION ${version} LANGUAGES C CXX)

option(RAPT_BUILD_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})
option(RAPT_BUILD_TESTS "Build the C++ tests and the examples" OFF)
option(RAPT_BUILD_CHIP_TESTS "Build the tests of the GPU code on made-up chips" OFF)
option(RAPT_BUILD_MODEL_TESTS "With the tests, and where there is nvcc: sm100_prefill for the CPU" OFF)
option(RAPT_WARNINGS_AS_ERRORS "Fail on a compiler warning" OFF)
set(RAPT_SANITIZE "" CACHE STRING
    "Instrument the CPU code: address (with undefined behaviour, and the fuzzer) or thread")
set(RAPT_BUILD_ORT_PLUGIN AUTO CACHE STRING
    "Build the ONNX Runtime plugin: ON, OFF, or AUTO for where its headers can be had")
set(RAPT_CUDA_ARCHITECTURES "native" CACHE STRING
    "GPU architectures, such as 80;90a. native: those of the GPUs present. Empty: no CUDA")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(RAPT_CCACHE ccache)
  foreach(language C CXX CUDA)
    if(RAPT_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER ${RAPT_CCACHE})
    endif()
  endforeach()
endif()

# These are properties of each target, which rapt_options cannot hand on.
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Threads REQUIRED)

# A front end sees only the public headers, so it cannot reach round the C ABI.
add_library(rapt_front_end_options INTERFACE)
target_compile_features(rapt_front_end_options INTERFACE cxx_std_20)
target_include_directories(rapt_front_end_options INTERFACE include)
target_link_libraries(rapt_front_end_options INTERFACE Threads::Threads)
set(RAPT_WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${RAPT_WARNINGS_AS_ERRORS}>:-Werror>)
target_compile_options(rapt_front_end_options INTERFACE
                       "$<$<COMPILE_LANGUAGE:C,CXX>:${RAPT_WARNINGS}>")

# The library and its tests also see src/.
add_library(rapt_options INTERFACE)
target_include_directories(rapt_options INTERFACE src)
target_link_libraries(rapt_options INTERFACE rapt_front_end_options)

if(RAPT_SANITIZE)
  include(cmake/Sanitizers.cmake)
endif()
add_subdirectory(src/cpu)
add_subdirectory(src/api)
if(RAPT_SANITIZE)
  rapt_instrument_library()
endif()
set(RAPT_OBJECTS rapt_api rapt_cpu rapt_cuda)

include(cmake/CudaArchitectures.cmake)
rapt_resolve_cuda_architectures(RAPT_RESOLVED_CUDA_ARCHITECTURES)
if(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  message(STATUS "rapt: CUDA code for ${RAPT_RESOLVED_CUDA_ARCHITECTURES}")
  # src/cuda names the architectures of each of its sources.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  include(cmake/CudaCode.cmake)
else()
  message(STATUS "rapt: no CUDA code (RAPT_CUDA_ARCHITECTURES names the GPUs to build for)")
endif()
add_subdirectory(src/cuda)

add_library(rapt SHARED)
add_library(rapt::rapt ALIAS rapt)
target_link_libraries(rapt PRIVATE ${RAPT_OBJECTS})
target_include_directories(rapt INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# For rapt.hpp. A project that has only C knows no C++ feature.
target_compile_features(rapt INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
# The CPU's worker threads outlive any dlclose, so their code must too.
target_link_options(rapt PRIVATE
  LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(rapt PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})
# The number rises only with a release that old binaries cannot run on. A wheel cannot hold the link
# from librapt.so that -lrapt needs, so there the library keeps that name, and pip has its version.
if(NOT SKBUILD)
  set_target_properties(rapt PROPERTIES SOVERSION 0)
endif()

include(cmake/Install.cmake)

if(RAPT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(RAPT_BUILD_ORT_PLUGIN)
  add_subdirectory(integrations/onnxruntime)
endif()
if(RAPT_BUILD_CHIP_TESTS)
  enable_testing()
  add_subdirectory(tests/chips)
  # The example kernel of the docs is compiled with them, so that it cannot go stale.
  add_library(rapt_minimal_kernel OBJECT EXCLUDE_FROM_ALL examples/minimal_kernel/entry.cu)
  target_link_libraries(rapt_minimal_kernel PRIVATE rapt_options)
  target_compile_options(rapt_minimal_kernel PRIVATE -std=c++20 -arch=sm_80)
  add_dependencies(rapt_chip_tests rapt_minimal_kernel)
endif()
if(RAPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/tcgen05)
  add_subdirectory(examples)
  if(TARGET rapt_ort)
    add_subdirectory(tests/ort)
  endif()
endif()
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(tools)
endif()
