# The nvcc options that give a source its machine code.

# For a source that runs on every chip. nvcc's front end takes half the time, so it runs once for
# each instruction set that the sources tell apart, and only ptxas runs for each chip.
# `ptx_result` gets the first chip that the embedded PTX serves, or INT32_MAX if there is none.
function(rapt_portable_code options_result ptx_result)
  set(architectures ${RAPT_RESOLVED_CUDA_ARCHITECTURES})
  list(SORT architectures COMPARE NATURAL)
  list(GET architectures 0 oldest)
  set(options "")
  set(${ptx_result} INT32_MAX PARENT_SCOPE)
  foreach(architecture IN LISTS architectures)
    string(REGEX MATCH "[0-9]+" chip ${architecture})
    if(chip GREATER_EQUAL 90)
      set(instructions 90)  # programmatic dependent launch
    elseif(chip EQUAL 89)
      set(instructions 89)  # FP8 conversions
    else()
      set(instructions 80)
    endif()
    list(APPEND options -gencode=arch=compute_${instructions},code=sm_${chip})
    # For chips that have no machine code here. A name such as 90a asks for one chip alone.
    if(chip STREQUAL oldest)
      list(APPEND options -gencode=arch=compute_${instructions},code=compute_${instructions})
      set(${ptx_result} ${instructions} PARENT_SCOPE)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES options)
  set(${options_result} "${options}" PARENT_SCOPE)
endfunction()
