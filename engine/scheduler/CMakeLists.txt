target_sources(outrider_engine PRIVATE
  ../cache/item_pool.cpp ../cache/prefix_cache.cpp ../cache/snapshot_points.cpp
  ../sampling/mask_workers.cpp ../sampling/sampler.cpp ../sampling/token_filter.cpp
  channel.cpp governor.cpp job.cpp mailbox.cpp rehearsal.cpp round_costs.cpp rounds.cpp scheduler.cpp slot_table.cpp
  step.cpp step_loop.cpp)
