# Sets RAPT_ORT_INCLUDE_DIR to ONNX Runtime's headers, of 1.24 or later: installed ones, or else a
# copy in the build folder, from conda-forge or from ONNX Runtime's own release.

macro(rapt_find_ort_headers)
  # This header came with 1.24, so older installations are passed over.
  find_path(RAPT_ORT_INCLUDE_DIR onnxruntime_env_config_keys.h
            HINTS ${folder}/conda/include ${folder}/${release}/include $ENV{CONDA_PREFIX}/include
            PATH_SUFFIXES onnxruntime onnxruntime/core/session
            DOC "The folder of onnxruntime_c_api.h")
endmacro()

function(rapt_provide_ort_headers)
  set(folder ${PROJECT_BINARY_DIR}/onnxruntime)
  # The headers are the same on every platform.
  set(release_version 1.24.2)
  set(release onnxruntime-linux-x64-${release_version})
  rapt_find_ort_headers()

  find_program(RAPT_CONDA NAMES micromamba mamba conda HINTS $ENV{MAMBA_ROOT_PREFIX}/bin)
  if(NOT RAPT_ORT_INCLUDE_DIR AND RAPT_CONDA)
    message(STATUS "rapt: getting ONNX Runtime's headers with ${RAPT_CONDA}")
    file(REMOVE_RECURSE ${folder}/conda)  # what an interrupted attempt left
    execute_process(COMMAND ${RAPT_CONDA} create --yes --quiet --no-deps --prefix ${folder}/conda
                            --override-channels --channel conda-forge "onnxruntime-cpp=1.24.*=*cpu"
                    TIMEOUT 600 OUTPUT_QUIET)
    rapt_find_ort_headers()
  endif()

  if(NOT RAPT_ORT_INCLUDE_DIR)
    message(STATUS "rapt: getting ONNX Runtime's headers from its release ${release_version}")
    file(DOWNLOAD
         https://github.com/microsoft/onnxruntime/releases/download/v${release_version}/${release}.tgz
         ${folder}/release.tgz STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 20)
    if(status MATCHES "^0;")
      execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf release.tgz ${release}/include
                      WORKING_DIRECTORY ${folder})
      rapt_find_ort_headers()
    endif()
    file(REMOVE ${folder}/release.tgz)
  endif()
endfunction()
