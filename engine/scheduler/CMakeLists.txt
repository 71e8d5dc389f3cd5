target_sources(outrider_engine PRIVATE
  ../cache/item_pool.cpp ../sampling/sampler.cpp
  channel.cpp job.cpp rehearsal.cpp round_costs.cpp rounds.cpp scheduler.cpp step_loop.cpp)
