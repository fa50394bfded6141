# Installs the library, its headers and the files of find_package(rapt). A wheel keeps all three
# inside its package.
if(SKBUILD)
  set(RAPT_LIBRARY_DESTINATION rapt)
  set(header_destination rapt/include)
  set(config_destination rapt/cmake)
else()
  include(GNUInstallDirs)
  set(RAPT_LIBRARY_DESTINATION ${CMAKE_INSTALL_LIBDIR})
  set(header_destination ${CMAKE_INSTALL_INCLUDEDIR})
  set(config_destination ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)
endif()

install(TARGETS rapt EXPORT rapt
        LIBRARY DESTINATION ${RAPT_LIBRARY_DESTINATION} INCLUDES DESTINATION ${header_destination})
install(DIRECTORY include/rapt DESTINATION ${header_destination})

install(EXPORT rapt NAMESPACE rapt:: FILE rapt-targets.cmake DESTINATION ${config_destination})
include(CMakePackageConfigHelpers)
set(version_file ${PROJECT_BINARY_DIR}/rapt-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
install(FILES cmake/rapt-config.cmake ${version_file} DESTINATION ${config_destination})
