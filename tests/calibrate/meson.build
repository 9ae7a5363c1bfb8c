test('calibrate', executable('test-calibrate', 'test_calibrate.c', dependencies: rig), timeout: 300)
test('feedback', executable('test-feedback', 'test_feedback.c', dependencies: rig))
