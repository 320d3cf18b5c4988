overrides:
- limit=200
- ood.test=[uniform]
- model.options.widths=[16,16]
- model.recipe.batch_size=20
- model.recipe.lr=0.01
- trainer.max_epochs=4
- seed=1
error: it did not finish
results: .
