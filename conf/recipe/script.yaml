# @package _global_
# An existing xmp.spawn script, unchanged, with the preflight and supervision around it.
recipe:
  _target_: recipes.script.spec.ScriptSpec
  name: script
  entry: ???  # file.py:function, called with each rank's index. Or file.py, run as a program
  args: []    # its sys.argv[1:]. Arguments after -- are added as they are
