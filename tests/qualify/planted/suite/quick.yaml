name: quick
args: [runtime.backend=eager]
cases:
  first: {args: [recipe=planted], steps: 4}
  second: {args: [recipe=planted, "recipe.faults=[hang]"], steps: 6}
