# The ONNX Runtime plugin. It reaches the engine through the C ABI, and does not link ONNX Runtime.
include(${PROJECT_SOURCE_DIR}/cmake/ProvideOnnxRuntime.cmake)
rapt_provide_ort_headers()
if(NOT RAPT_ORT_INCLUDE_DIR)
  set(level FATAL_ERROR)
  if(RAPT_BUILD_ORT_PLUGIN STREQUAL "AUTO")
    set(level STATUS)
  endif()
  message(${level} "rapt: no ONNX Runtime plugin, for want of the headers of 1.24 or later "
                   "(RAPT_ORT_INCLUDE_DIR names their folder)")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(rapt_ort_objects OBJECT ${sources} gpu/allocator.cpp gpu/stream.cpp gpu/transfer.cpp)
target_link_libraries(rapt_ort_objects PUBLIC rapt_front_end_options)
target_include_directories(rapt_ort_objects PUBLIC ${PROJECT_SOURCE_DIR}/integrations)
target_include_directories(rapt_ort_objects SYSTEM PUBLIC ${RAPT_ORT_INCLUDE_DIR})

# A plugin library, once the caller has added an implementation of gpu/runtime.hpp to it.
function(rapt_add_ort_plugin name)
  set(exports ${PROJECT_SOURCE_DIR}/integrations/onnxruntime/exports.map)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE rapt_ort_objects rapt)
  target_link_options(${name} PRIVATE
    LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:-z,nodelete)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})
endfunction()

if(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  find_package(CUDAToolkit REQUIRED)
  rapt_add_ort_plugin(rapt_ort gpu/runtime.cu)
  target_link_libraries(rapt_ort PRIVATE CUDA::cudart_static)
  rapt_portable_code(code ptx_architecture)
  set_property(SOURCE gpu/runtime.cu PROPERTY COMPILE_OPTIONS -std=c++20 ${code})
else()
  rapt_add_ort_plugin(rapt_ort gpu/without_cuda.cpp)
endif()

# It lies beside librapt, wherever that goes.
get_target_property(folder rapt LIBRARY_OUTPUT_DIRECTORY)
if(NOT folder)
  set(folder ${PROJECT_BINARY_DIR})
endif()
set_target_properties(rapt_ort PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${folder} INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS rapt_ort LIBRARY DESTINATION ${RAPT_LIBRARY_DESTINATION})
