"""Trains a MobileNetV2 on random images, with about a third of the activation memory.

It needs: pip install torchvision
"""

import torch
import torchvision

import fusednorm

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torchvision.models.mobilenet_v2(num_classes=10).to(device)
fusednorm.convert(model, recompute=True)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
images, labels = torch.randn(16, 3, 64, 64, device=device), torch.randint(10, (16,), device=device)
for step in range(8):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
