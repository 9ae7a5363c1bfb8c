foreach name : ['bpe', 'corpus', 'document', 'tokenizer', 'tokenizer_files']
  test('text_' + name, executable('test_' + name, 'test_' + name + '.c', dependencies: [corpus, test_support]))
endforeach

# For the Python tests.
executable('print_ids', 'print_ids.c', 'family.c', dependencies: omniq)
executable('write_vocabulary', 'write_vocabulary.c', 'family.c', dependencies: omniq)
