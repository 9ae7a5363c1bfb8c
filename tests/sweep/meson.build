# Run by tests/python/test_sweep_page.py.
executable('show_results', 'show_results.c', dependencies: sweep_show)
