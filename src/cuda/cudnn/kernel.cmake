option(RAPT_REQUIRE_CUDNN "Fail a CUDA build that cannot include the cudnn kernel" OFF)

# Only headers are needed. They may lie with CUDA's, with the system's, or in NVIDIA's wheels.
function(rapt_find_cudnn_headers)
  find_package(Python QUIET COMPONENTS Interpreter)
  find_path(RAPT_CUDNN_INCLUDE_DIR cudnn.h
            HINTS ${CUDAToolkit_INCLUDE_DIRS} ${Python_SITEARCH}/nvidia/cudnn/include)
  find_path(RAPT_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${Python_SITEARCH}/include)
  set(cudnn_version_file ${RAPT_CUDNN_INCLUDE_DIR}/cudnn_version.h)
  set(frontend_version_file ${RAPT_CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h)
  if(EXISTS ${cudnn_version_file} AND EXISTS ${frontend_version_file})
    file(STRINGS ${cudnn_version_file} is_cudnn_9 REGEX "^#define CUDNN_MAJOR 9")
    file(STRINGS ${frontend_version_file} line REGEX "^#define CUDNN_FRONTEND_MINOR_VERSION ")
    string(REGEX MATCH "[0-9]+" minor "${line}")
  endif()
  # An evicted plan's code must outlive the CUDA graphs that captured it, which 1.35 sees to.
  set(has_headers FALSE PARENT_SCOPE)
  if(is_cudnn_9 AND minor GREATER_EQUAL 35)
    set(has_headers TRUE PARENT_SCOPE)
  endif()
endfunction()

set(has_headers FALSE)
if(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  rapt_find_cudnn_headers()
endif()

set(absence "")
if(has_headers)
  message(STATUS "rapt: cudnn kernel, with the frontend in ${RAPT_CUDNN_FRONTEND_INCLUDE_DIR}")
  # What calls cuDNN is a target of its own, for which the tests on made-up chips have stand-ins.
  add_library(rapt_cudnn OBJECT cudnn/library.cpp cudnn/plan.cpp)
  target_include_directories(rapt_cudnn SYSTEM PRIVATE
    ${RAPT_CUDNN_FRONTEND_INCLUDE_DIR} ${RAPT_CUDNN_INCLUDE_DIR})
  target_link_libraries(rapt_cudnn PUBLIC rapt_options CUDA::cudart_static ${CMAKE_DL_LIBS})
  # The frontend's host code is large, and little of it runs more than once for a plan.
  set_source_files_properties(cudnn/plan.cpp PROPERTIES COMPILE_OPTIONS -O1)
  set(RAPT_OBJECTS ${RAPT_OBJECTS} rapt_cudnn PARENT_SCOPE)
elseif(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  set(level STATUS)
  if(RAPT_REQUIRE_CUDNN)
    set(level FATAL_ERROR)
  endif()
  message(${level} "rapt: no cudnn kernel. It needs the headers of cuDNN 9 and of its frontend 1.35 "
                   "or later, and found ${RAPT_CUDNN_INCLUDE_DIR} and ${RAPT_CUDNN_FRONTEND_INCLUDE_DIR}")
  set(absence ABSENT "this build lacks it: the headers of cuDNN or its frontend were not found")
endif()

rapt_add_kernel(cudnn PRIORITY 80 SOURCES entry.cpp passes.cu ${absence})
