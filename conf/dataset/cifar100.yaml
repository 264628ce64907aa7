name: cifar100
ood: [mnist, kmnist, svhn, cifar10, stl10, fashion_mnist]
