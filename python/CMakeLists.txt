# The stable ABI serves every later Python too. nanobind supports it from 3.12.
set(components Interpreter Development.Module)
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
  list(APPEND components OPTIONAL_COMPONENTS Development.SABIModule)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS ${components})

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no nanobind. Install it, name another Python with "
                      "-DPython_EXECUTABLE, or leave the package out with -DRAPT_BUILD_PYTHON=OFF")
endif()

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE LTO NB_SUPPRESS_WARNINGS NB_DOMAIN rapt
                    ${sources})
target_link_libraries(_native PRIVATE rapt rapt_front_end_options)
list(JOIN RAPT_RESOLVED_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(binding/module.cpp PROPERTIES
  COMPILE_DEFINITIONS "RAPT_CUDA_ARCHITECTURES=\"${architectures}\"")

# The build folder holds an importable package: the libraries, and links to the Python sources.
set(package ${PROJECT_BINARY_DIR}/python/rapt)
set_target_properties(rapt _native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)

file(GLOB_RECURSE staged ${package}/*)
list(FILTER staged EXCLUDE REGEX "/librapt\\.so$")
foreach(path IN LISTS staged)
  if(IS_SYMLINK ${path})
    file(REMOVE ${path})
  endif()
endforeach()
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rapt
     rapt/*.py rapt/*.pyi rapt/*.cpp rapt/py.typed)
foreach(module IN LISTS modules)
  get_filename_component(folder ${package}/${module} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/rapt/${module} ${package}/${module} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION ${RAPT_LIBRARY_DESTINATION})
endif()
