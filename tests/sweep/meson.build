# Run by tests/python/test_sweep_page.py.
executable('show_results', 'show_results.c', dependencies: sweep_show)
# Run by tests/python/test_sweep.py.
executable('sweep_in_locale', 'sweep_in_locale.c', dependencies: omniq)
