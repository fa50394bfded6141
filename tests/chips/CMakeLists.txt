# The real kernel table and launchers, over stand-ins for the CUDA runtime and for cuDNN.
if(NOT TARGET rapt_cudnn)
  message(FATAL_ERROR "RAPT_BUILD_CHIP_TESTS needs RAPT_CUDA_ARCHITECTURES, such as 80;90a;100;120a, "
                      "and the headers of cuDNN")
endif()
include(${PROJECT_SOURCE_DIR}/cmake/ProvideGoogleTest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(rapt_chip_tests ${sources})
target_link_libraries(rapt_chip_tests PRIVATE
  rapt_api rapt_cpu rapt_cuda rapt_options GTest::gtest_main)
foreach(function __cudaRegisterFunction cudaSetDevice cudaFuncSetAttribute
                 cudaFuncGetAttributes cudaLaunchKernelExC cudaGetDriverEntryPointByVersion)
  target_link_options(rapt_chip_tests PRIVATE LINKER:--wrap=${function})
endforeach()
target_compile_options(rapt_chip_tests PRIVATE -O0)
set_target_properties(rapt_chip_tests PROPERTIES LINKER_LANGUAGE CXX)

find_package(Python QUIET COMPONENTS Interpreter)
find_program(RAPT_CUOBJDUMP cuobjdump REQUIRED
             HINTS ${Python_SITEARCH}/nvidia/cu13/bin ${CUDAToolkit_BIN_DIR})
list(JOIN RAPT_RESOLVED_CUDA_ARCHITECTURES " " architectures)
file(GENERATE OUTPUT this_build.hpp CONTENT
     "#define RAPT_ARCHITECTURES \"${architectures}\"
#define RAPT_CUOBJDUMP \"${RAPT_CUOBJDUMP}\"
#define RAPT_KERNEL_OBJECTS \"$<JOIN:$<FILTER:$<TARGET_OBJECTS:rapt_cuda>,INCLUDE,\\.cu\\.o$>,\\n>\"\n")
target_include_directories(rapt_chip_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME rapt_chip_tests COMMAND rapt_chip_tests)
