import torch

from tests.saved import FOLDER, MODELS, outputs
from torchkreg.layers.saving import FORMAT_VERSION

torch.manual_seed(0)
x = torch.randn(24, 2, dtype=torch.float64)
noisy = x.sin() + 0.2 * torch.randn(24, 2)
targets = {
    "frechet": torch.nn.functional.normalize(torch.nn.functional.pad(noisy, (0, 1), value=2), dim=1),
    "discriminant": ["left" if value < 0 else "right" for value in noisy[:, 0]],
}
for name, make in MODELS.items():
    if not (path := FOLDER / f"{name}-{FORMAT_VERSION}.pt").exists():
        model = make().fit(
            x, targets.get(name, noisy), sample_weight=1 + torch.rand(24), groups=torch.arange(24) // 2
        )
        torch.save({"state": model.state_dict(), "outputs": outputs(model)}, path)
