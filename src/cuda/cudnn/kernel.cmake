option(RAPT_REQUIRE_CUDNN "Fail a CUDA build that cannot include the cudnn kernel" OFF)

set(has_headers FALSE)
if(RAPT_RESOLVED_CUDA_ARCHITECTURES)
  include(${CMAKE_CURRENT_LIST_DIR}/headers.cmake)
  rapt_provide_cudnn_headers(has_headers)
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

rapt_add_kernel(cudnn PRIORITY 80 SOURCES entry.cpp call.cpp set_up.cu finish.cu ${absence})
