import pytest
import torch

import nbloader

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def test_the_trainer_takes_the_dataset_with_dict_fields(pets_in_s3, tmp_path):
    fields = {"pixel_values": "image", "labels": "label"}
    splits = nbloader.load_splits(pets_in_s3, val_fraction=0.2, size=16, fields=fields)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes)
    arguments = transformers.TrainingArguments(
        str(tmp_path), num_train_epochs=8, learning_rate=0.01, use_cpu=True, report_to=[], save_strategy="no"
    )
    trainer = transformers.Trainer(
        transformers.ViTForImageClassification(config),
        arguments,
        train_dataset=splits["train"].dataset,
        eval_dataset=splits["val"].dataset,
    )
    before = trainer.evaluate()["eval_loss"]
    assert trainer.train().global_step == 8 * 3
    assert trainer.evaluate()["eval_loss"] < 0.7 * before
    assert trainer.predict(splits["val"].dataset).label_ids.tolist() == splits["val"].dataset.targets
