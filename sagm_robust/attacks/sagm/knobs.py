from types import SimpleNamespace
P=SimpleNamespace(side=75,chunk=2**19,tsteps=12,mu=.8,b0=1.,bv=1.,jit=.5,shr=.9,gw=1.,tstep=.25,gkeep=0.,cr0=2.,lum=.65,lumw=.5,chra=.5,centre=.5,pw=2.,pat=25,soft=1,F=2.5,gF=1.,floor=.02,down=.12)
