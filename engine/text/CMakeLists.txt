find_package(Boost 1.81 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

outrider_library(outrider_text
  SOURCES added_tokens.cpp infill_tokens.cpp merger.cpp nfc.cpp recipe.cpp splitter.cpp text_stream.cpp tokenizer.cpp utf8.cpp
          character_map.cpp unigram.cpp vocabulary.cpp word_piece.cpp
  PUBLIC outrider_formats
  PRIVATE Boost::headers PkgConfig::PCRE2 PkgConfig::UTF8PROC)
