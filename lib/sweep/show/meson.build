sweep_show_sources = files(
  'csv.c', 'page.c', 'plot.c',
  'axis.c', 'block_chart.c', 'labels.c', 'markup.c', 'points.c', 'series.c', 'size_chart.c', 'style.c')
sweep_show = declare_dependency(
  link_with: static_library('oq_sweep_show', sweep_show_sources, dependencies: io),
  dependencies: io)
