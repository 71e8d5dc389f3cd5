// The code books of the IQ2 and IQ3 types. They are part of the GGUF format, and were designed by Iwan Kawrakow for
// ggml (MIT licence, copyright the ggml authors).
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/dtype.h"

namespace outrider::kernels {

// An entry holds the ranks of the magnitudes of eight weights (IQ2: 0 to 2) or four (IQ3: 0 to 7). Weight i has nibble
// i / 4 of byte i % 4.
struct Grids {
  uint32_t entries[256 + 512 + 1024 + 256 + 512];
};

constexpr int first_grid_entry(DType type) {
  switch (type) {
    case DType::kIQ2_XS:
      return 256;
    case DType::kIQ2_S:
      return 768;
    case DType::kIQ3_XXS:
      return 1792;
    case DType::kIQ3_S:
      return 2048;
    default:
      return 0;
  }
}

namespace grid_text {

// Read as numbers with a rank for each digit, the first weight's lowest, a book's entries rise. Each character is the
// step to the next entry in base 36, except that a z adds 35 to the step that follows.
inline constexpr std::string_view kIQ2_XXS =
    "02222226242226642626c8264eucc2iz1q26a2624ca26c624cek2ao2iui6426c4262moozlazz026a8ic64e6ci8azdazf6c4ckz7wyezx26is"
    "q4zxzbz926mg82zf8zd2zza26iez5skzzqoczdzzzlzh266426684a26iis84o8o8au6cz1gmazpzzc26i4zfz74azlwi6462z16oqzbzz0zza2o"
    "zz4z3z7a6wzpzpzz86iouz5zluz14zzg2zbzzztzzzzzz426kssccztzz2264eiz1wymkiz3zzczzizz46c6zbmz5znzfkazzizzzzz5z9zzzz6y"
    "muzz4zzqzzzzzzzjzd";
inline constexpr std::string_view kIQ2_XS =
    "0222222222222422222224262224242a222222222262224266426i222426a264e8k22222224262224224a26i222426a26a8s26e42so22222"
    "2646266ci8226is6ki6z94a22222224262224268226i222426a26ic2e224iiz1222426a242c6s26izjcmzd262gckm4zbzxz722222226a26i"
    "ia26i6gwkyo426g2zjsawcgzp462amkezncocz342k222222242622222264626i222426a26i4g8262e2zj2224242a26icg26c6z9a8m6zb26i"
    "488yak6gwzz82224266426is264e2zhuzf226a8iai86zd6z5wm8cg8ysa2zzz5o26ic8ck2zzweugezz6i4z9zzizhzfzty8y2224268226i2m2"
    "2224ia6z3iz12g642622eigkuzbkz3s6gma2m8zzqy68a426iegokszz4kk4q66ztz32z9zzkz5z3zpwz1242a8zbzb6y424ksiz1z5zzzz4kka2"
    "4zd66zj2zb2z3g";
inline constexpr std::string_view kIQ2_S =
    "0222222222222422222224222222242644222222224262224222242426226262224268222224e44488222222242222222222222226222242"
    "4262222222224242222222426222426a22224e42426a26i22242222442222222242648e2262224842426a8ia2842ayc22222224224222422"
    "222224224424262222222222224222222242622242g2424626462g26i222422224242222222426222426a2222222426222426a26i42426a2"
    "6iq222224248222426a2o222426a26gma6iez52224222244226228684e226226822626a26i8c4246o2g4222242426222426a26i42426a26e"
    "4s26igz3462g26qi226znmcsc2k2222222222242222222222262642426222422222262222222426222426a262226642426a2o22222222222"
    "242222222426222426a22222224262224268226i222426a26im6242222426222426c6i222426a26iee26izj2224222222242222222426222"
    "42g2222222426222426a26i42426a26g2s2222222426222426a26i222426a26is26e4zj222426a268as26izjgz7k422422242642426c6i22"
    "2426a26ige6iew842426a26is26i8gegzvg26z5kcqzzez982224242462622248462g24222242622242g26g24422g26zb222222248222426a"
    "26i222426a26i8k26g2zj462g26z382omzhm2ci824222266222426a26i462g268z326izf4222426a26iee26iz748wgy26e4zh2y4zzz1i444"
    "86226z36smy6c42u42g426iye6gzzwzhgzfzbks2a24z1k";
inline constexpr std::string_view kIQ3_XXS =
    "0225241279p2425274327bc822572724a6e4612bz0jk5bc246jgzgnk42leg25272522b1o2772zc25277y62e9dgb4z0z54ijczz7ew2725243"
    "9v223277r41827612d1dk74z94xeokarzy2bns7272ld562e9b2r25dlgfizqfj66crvilz5lkbe2c4zz7kf1g6huvz2bxelzz732ezfnn86gnve"
    "w8z6tb4z08nzz9z9ezfg2etwuz2z16zz0xz2zez5ezf221igz9az7r5mdelxgv2izx";
inline constexpr std::string_view kIQ3_S =
    "01132111222146523222527331112414334247d456142133343463222d386432723642d243b4236636fa2c245642f5b32ehf722c245d4k11"
    "24122212732e239612324573672e62a3214663a3a7331366145h6b252d27424l73672fz443d2r2527c4h68122212223241272232d1323263"
    "4334367o33a2572a4a34234925276eb693734p3759d1bd825as4k4d2b5q722237225232a6822752dga42a6a2cp7452419246e86547h64d72"
    "b5aadjjw2d2bz046643377ga522765664k2554a5f36c525274z02ib1pc2axphko5bb6p646e433c6522579w69a56dn51fd5c663cacz1cj2zk"
    "w2ezk22c2lgg7tmi6b568c5fziefe3pklrz62zi4392c2c6g7bf2s34637hpo3em465oz7gwnz4";

constexpr void expand(std::string_view steps, uint32_t num_ranks, uint32_t* entries) {
  uint32_t number = 0;
  for (const char step : steps) {
    number += step <= '9' ? step - '0' : step - 'a' + 10;
    if (step == 'z') continue;
    for (uint32_t i = 0, rest = number; rest != 0; ++i, rest /= num_ranks) {
      *entries |= rest % num_ranks << (i % 4 * 8 + i / 4 * 4);
    }
    ++entries;
  }
}

constexpr Grids expand_all() {
  Grids grids{};
  expand(kIQ2_XXS, 3, grids.entries + first_grid_entry(DType::kIQ2_XXS));
  expand(kIQ2_XS, 3, grids.entries + first_grid_entry(DType::kIQ2_XS));
  expand(kIQ2_S, 3, grids.entries + first_grid_entry(DType::kIQ2_S));
  expand(kIQ3_XXS, 8, grids.entries + first_grid_entry(DType::kIQ3_XXS));
  expand(kIQ3_S, 8, grids.entries + first_grid_entry(DType::kIQ3_S));
  return grids;
}

}  // namespace grid_text

inline constexpr Grids kGrids = grid_text::expand_all();

}  // namespace outrider::kernels
