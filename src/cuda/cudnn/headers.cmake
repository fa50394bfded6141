# The headers of cuDNN and of its frontend, which are all that the build needs of either.
option(RAPT_DOWNLOAD_CUDNN "Under pip, get missing headers of cuDNN from NVIDIA's wheels" ON)

# Sets `variable` to the folder of `header`, unless its version's `macro` is under `least`.
function(rapt_find_versioned_header variable header macro least)
  find_path(${variable} ${header} HINTS ${ARGN})
  if(EXISTS ${${variable}}/${header})
    file(STRINGS ${${variable}}/${header} line REGEX "^#define ${macro} ")
    string(REGEX MATCH "[0-9]+" version "${line}")
  endif()
  if(NOT version GREATER_EQUAL least)
    set(${variable} ${variable}-NOTFOUND CACHE PATH "" FORCE)
  endif()
endfunction()

macro(rapt_find_cudnn_headers)
  rapt_find_versioned_header(RAPT_CUDNN_INCLUDE_DIR cudnn_version.h CUDNN_MAJOR 9
    ${folder}/nvidia/cudnn/include ${CUDAToolkit_INCLUDE_DIRS} ${Python_SITEARCH}/nvidia/cudnn/include)
  # An evicted plan's code must outlive the CUDA graphs that captured it, which 1.35 sees to.
  rapt_find_versioned_header(RAPT_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend_version.h
    CUDNN_FRONTEND_MINOR_VERSION 35 ${folder}/include ${Python_SITEARCH}/include)
endmacro()

# Keeps only `headers` of the wheel that the other arguments name to pip.
function(rapt_download_headers folder headers)
  message(STATUS "rapt: getting cuDNN's headers by pip download ${ARGN}")
  execute_process(COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --only-binary :all:
                          --dest ${folder}/wheel ${ARGN})
  file(GLOB wheels ${folder}/wheel/*.whl)
  foreach(wheel IN LISTS wheels)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS ${headers}/*)
  endforeach()
  file(REMOVE_RECURSE ${folder}/wheel)
endfunction()

function(rapt_provide_cudnn_headers found)
  set(folder ${PROJECT_BINARY_DIR}/cudnn)
  find_package(Python QUIET COMPONENTS Interpreter)
  rapt_find_cudnn_headers()
  if(SKBUILD AND RAPT_DOWNLOAD_CUDNN)
    if(NOT RAPT_CUDNN_INCLUDE_DIR)
      rapt_download_headers(${folder} nvidia/cudnn/include
                            "nvidia-cudnn-cu${CUDAToolkit_VERSION_MAJOR}~=9.19")
    endif()
    if(NOT RAPT_CUDNN_FRONTEND_INCLUDE_DIR)
      rapt_download_headers(${folder} include --group ${PROJECT_SOURCE_DIR}/pyproject.toml:cudnn)
    endif()
    rapt_find_cudnn_headers()
  endif()
  if(RAPT_CUDNN_INCLUDE_DIR AND RAPT_CUDNN_FRONTEND_INCLUDE_DIR)
    set(${found} TRUE PARENT_SCOPE)
  endif()
endfunction()
