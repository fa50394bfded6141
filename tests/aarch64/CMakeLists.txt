# The CPU kernels and their tests, cross-compiled for 64-bit Arm and run under qemu-user.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu)
project(rapt_aarch64 LANGUAGES CXX)

get_filename_component(root ../.. ABSOLUTE)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  unset(CMAKE_CXX_COMPILER_LAUNCHER CACHE)
endif()
set(CMAKE_DISABLE_FIND_PACKAGE_GTest ON)
include(${root}/cmake/ProvideGoogleTest.cmake)

add_library(rapt_options INTERFACE)
target_compile_features(rapt_options INTERFACE cxx_std_20)
target_include_directories(rapt_options INTERFACE ${root}/src)
target_compile_options(rapt_options INTERFACE -O1 -Wall -Wextra -Wshadow -Werror -Wno-psabi)
add_subdirectory(${root}/src/cpu cpu)
# It is linked but not run, and optimising it would take a quarter of the build.
set_property(SOURCE ${root}/src/cpu/builds/portable.cpp TARGET_DIRECTORY rapt_cpu
             PROPERTY COMPILE_OPTIONS -Og)

add_executable(rapt_tests ../cpp/cpu_routines_test.cpp ../cpp/cpu_threads_test.cpp)
target_link_libraries(rapt_tests PRIVATE rapt_cpu GTest::gtest_main)

enable_testing()
foreach(type Float Double)
  add_test(NAME Neon${type} COMMAND rapt_tests --gtest_filter=*Neon${type}-*LongUnsplit*:*Invariant*)
  set_property(TEST Neon${type} PROPERTY ENVIRONMENT RAPT_TEST_SEED_LIMIT=48)
endforeach()
# QEMU 7 itself aborts when a forked child starts a thread.
add_test(NAME threads COMMAND rapt_tests --gtest_filter=CpuThreads.*-*Forked*)
