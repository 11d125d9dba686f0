// Ranks priorities without sorting them: 32 counting passes that have no branch to mispredict.

// The largest value that at least `count` keys reach. The keys fill whole vectors.
uint32_t find_cut(const uint32_t* keys, int padded, int count) {
  uint32_t cut = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    Ints lanes{};
    for (int i = 0; i < padded; i += kLanes) lanes -= load<Words>(keys + i) >= (cut | bit);
    int reached = 0;
    for (int lane = 0; lane < kLanes; ++lane) reached += lanes[lane];
    if (reached >= count) cut |= bit;
  }
  return cut;
}
