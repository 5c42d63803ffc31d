# %%
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.ones(5, device=device)
w = torch.randn(5, 3, device=device, requires_grad=True)
b = torch.randn(3, device=device, requires_grad=True)
w.register_hook(lambda grad: print("gradient's norm:", grad.norm().item()))
w

# %%
z = x @ w + b
loss = torch.nn.functional.binary_cross_entropy_with_logits(z, torch.zeros_like(z))
print(f"z comes from {z.grad_fn}")
loss

# %%
loss.backward()
print(w.grad, b.grad)

# %%
# %%time
print(loss, z.requires_grad, z.is_leaf)
with torch.no_grad():
    w -= 0.1 * w.grad
(x @ w + torch.rand_like(b)).square().sum().backward()
w.grad
