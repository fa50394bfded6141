# What `native` finds on made-up machines, and the nvcc options that each list of GPUs gets.
cmake_minimum_required(VERSION 3.24)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/CudaArchitectures.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/CudaCode.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/AddKernel.cmake)

# In place of compiling a kernel, this records its options.
function(rapt_add_cuda_sources code)
  set_property(GLOBAL PROPERTY kernel_options "${code}")
endfunction()

function(expect got want)
  string(REGEX REPLACE "-gencode=arch=compute_|,code" "" got "${got}")
  if(NOT got STREQUAL want)
    message(SEND_ERROR "got '${got}', want '${want}'")
  endif()
endfunction()

set(folder ${CMAKE_CURRENT_BINARY_DIR}/made_up_machine)
set(ENV{PATH} "${folder}:$ENV{PATH}")
file(WRITE ${folder}/nvidia-smi "#!/bin/sh\nprintf '%s\\n' 7.5 8.9 9.0 9.0 10.0 10.3 12.0 12.1\n")
file(CHMOD ${folder}/nvidia-smi PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
rapt_detect_cuda_architectures(found)
expect("${found}" "89;90a;100;103;120a;121a")

function(expect_code RAPT_RESOLVED_CUDA_ARCHITECTURES portable first_ptx_chip for_some_chips)
  rapt_portable_code(options chip)
  expect("${options}" "${portable}")
  expect("${chip}" "${first_ptx_chip}")
  set_property(GLOBAL PROPERTY kernel_options "")
  rapt_add_kernel(some_chips PRIORITY 40 CHIPS 90 120a 121a SOURCES entry.cu)
  get_property(options GLOBAL PROPERTY kernel_options)
  expect("${options}" "${for_some_chips}")
endfunction()

expect_code("80;90a;100;120a" "80=sm_80;80=compute_80;90=sm_90;90=sm_100;90=sm_120" 80
            "90=sm_90;120a=sm_120a")
expect_code("120;86" "80=sm_86;80=compute_80;90=sm_120" 80 "120a=sm_120a")
expect_code("89" "89=sm_89;89=compute_89" 89 "")
expect_code("103" "90=sm_103;90=compute_90" 90 "")
expect_code("121a" "90=sm_121" INT32_MAX "121a=sm_121a")
