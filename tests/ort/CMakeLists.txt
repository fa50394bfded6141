# The plugin over a mock GPU, for the Python tests. It is never installed.
rapt_add_ort_plugin(rapt_ort_mock mock_gpu.cpp)
foreach(function rapt_onnx_attention rapt_group_query_attention rapt_multi_head_attention
                 rapt_paged_attention)
  target_link_options(rapt_ort_mock PRIVATE LINKER:--wrap=${function},--wrap=${function}_shapes)
endforeach()

# The C++ example links the library of the onnxruntime wheel, which lacks the link that names it.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c
                        "import importlib.util as u; print(u.find_spec('onnxruntime').origin)"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
cmake_path(GET package PARENT_PATH package)
file(GLOB library "${package}/capi/libonnxruntime.so.*")
if(NOT library)
  if(NOT RAPT_BUILD_ORT_PLUGIN STREQUAL "AUTO")
    message(FATAL_ERROR "${Python_EXECUTABLE} has no onnxruntime to test the plugin with")
  endif()
  return()
endif()
set(link ${CMAKE_CURRENT_BINARY_DIR}/libonnxruntime.so.1)
file(CREATE_LINK ${library} ${link} SYMBOLIC)

add_executable(ort_session ${PROJECT_SOURCE_DIR}/examples/ort_session.cpp)
target_compile_features(ort_session PRIVATE cxx_std_20)
target_compile_options(ort_session PRIVATE ${RAPT_WARNINGS})
target_include_directories(ort_session SYSTEM PRIVATE ${RAPT_ORT_INCLUDE_DIR})
target_link_libraries(ort_session PRIVATE ${link})
add_test(NAME example_ort_session COMMAND ort_session $<TARGET_FILE:rapt_ort>)
set_tests_properties(example_ort_session PROPERTIES
  PASS_REGULAR_EXPRESSION "runs on rapt kernel cpu_.*the running mean")
