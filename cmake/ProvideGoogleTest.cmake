# The installed GoogleTest, or else its source in the build folder: from the system's package
# archive where there is one, since that works wherever apt does, and otherwise from its repository.
find_package(GTest QUIET)
if(GTest_FOUND)
  return()
endif()

set(folder ${PROJECT_BINARY_DIR}/googletest)
set(unpacked ${folder}/usr/src/googletest)
if(NOT EXISTS ${unpacked})
  file(MAKE_DIRECTORY ${folder})
  execute_process(COMMAND sh -c "apt-get download googletest && dpkg -x googletest_*.deb ."
                  WORKING_DIRECTORY ${folder} OUTPUT_QUIET ERROR_QUIET)
endif()
if(EXISTS ${unpacked})
  set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST ${unpacked})
endif()

include(FetchContent)
set(INSTALL_GTEST OFF CACHE BOOL "")
set(BUILD_GMOCK OFF CACHE BOOL "")
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                     GIT_TAG v1.15.2 GIT_SHALLOW ON)
FetchContent_MakeAvailable(googletest)
